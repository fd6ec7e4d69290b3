"""This is a package so that its files can share fixtures that end with the last of them."""
