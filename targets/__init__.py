"""Tries Tileweld on other vendors' drivers, with no GPU. docs/development.md is the guide."""
