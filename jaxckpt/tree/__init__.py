"""Pytrees as plain data: structure, leaves, paths and fitting. Nothing here touches a file."""
