"""svmlight (LIBSVM) files: `source.py` reads whole lines, `parse.py` rows, `load.py` matrices."""
