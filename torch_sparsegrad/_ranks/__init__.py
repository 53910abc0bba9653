"""Messages between the ranks of a process group. A lone process counts as a group of one."""
