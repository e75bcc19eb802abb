"""Turns a JSON schema into a grammar, for answers and for the arguments of tools.

`reader` makes a schema into a `formulas.Formula`. `solver` works out the `shapes` that a value may then have, and
`writer` writes their rules. Where no grammar is exact, it allows less than the schema does, and never more.
"""
