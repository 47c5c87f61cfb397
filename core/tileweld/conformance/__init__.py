"""The suite that every backend must pass. docs/conformance.md describes it, and `tileweld conform` runs it."""

from tileweld.conformance.case import Case
from tileweld.conformance.catalog import cases
from tileweld.conformance.collect import pytest_suite
from tileweld.conformance.result import Result
from tileweld.conformance.target import Target

__all__ = ["Case", "Result", "Target", "cases", "pytest_suite"]
