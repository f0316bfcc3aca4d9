"""Decides whether an artifact gives the original's answers.

survey.py    runs the model, and collects suites of cases (cases/, traces/, behaviour/)
checking.py  runs the artifact on them
judging.py   gives a result for each case and output (measures/)
verdict.py   turns the results into the verdict
"""
