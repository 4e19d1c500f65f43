"""Checks a partitioned program by running it beside the unsharded one."""
