"""Recurrences. One kernel has a phase's products and its gates, and keeps the states' history in its result.

It is launched once to copy the first states, and then once for each phase of each step. Its last buffer holds the
launch's number. Only `serial` loops over the steps itself.
"""
