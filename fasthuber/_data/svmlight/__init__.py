"""Read svmlight (LIBSVM) files, whose lines are `target [qid:N] index:value ...`.

`source.py` cuts a file into blocks of whole lines, `parse.py` turns each block into rows, and
`load.py` joins the rows into sparse matrices, whose arrays `growing.py` holds.
"""
