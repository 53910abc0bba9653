"""The ranks of a process group, and the messages between them. One process is a group too."""
