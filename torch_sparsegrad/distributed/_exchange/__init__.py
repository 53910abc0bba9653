"""How rows and their gradients travel between the ranks."""
