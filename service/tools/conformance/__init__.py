"""The conformance suite: test cases that any implementation can run, and the judging of them.

Start with `suite`, which defines the cases and their files. `case_list` is the format of cases.tsv.
`judging` judges one case's output, and `diagnosis` sums up the failures.
"""
