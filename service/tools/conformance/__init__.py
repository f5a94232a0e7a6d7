"""The conformance suite.

Start with `suite`, which defines the cases and their files. `case_list` is the format of cases.tsv.
`judging` judges one case's output, and `diagnosis` sums up the failures.
"""
