"""The checks that every backend and kernel passes. `kvhal conform` runs them; so can any test runner:

with Suite(open_device("cpu")) as suite:
    results = [suite.run(case) for case in cases()]
"""

from kvhal.conformance.suite import Case, Outcome, Result, Suite, cases

__all__ = ["Case", "Outcome", "Result", "Suite", "cases"]
