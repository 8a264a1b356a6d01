"""The batch job: `sparkfs fit` and `sparkfs apply`.

`cli.main` parses the arguments and opens a Spark session. `commands.run_fit` fits the selectors and
writes the model and the report. `commands.run_apply` transforms an input with that model.
"""
