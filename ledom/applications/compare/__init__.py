"""`ledom compare`. `rows` reduces each document to one row, and `summary` the rows to a table, a plot and a page.

A gap is the first model's bits minus the second's, so it is negative where the first model is better.
"""
