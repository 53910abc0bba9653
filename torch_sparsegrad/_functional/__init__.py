"""The segment and CSR ops as Python functions, which the package exports at its top level."""
