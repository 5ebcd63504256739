"""A module for each weight format, under the format's name. Importable without PyPTO.

Its `product(x, weight, columns, used)` gives x @ weight.T in fp32, without the bias. `columns` and
`used` are as in `multiply`. A format with groups has a `CODEBOOK` instead, for `pieces/grouped`.
"""
