"""`TabularNet`: its encoder of raw columns, its module, and how it is trained."""
