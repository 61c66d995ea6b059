"""Every published figure. See __main__.py."""
