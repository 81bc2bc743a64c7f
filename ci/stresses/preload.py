"""Slow imports, done once by the fork server from which the stress jobs start their recorders."""

import filelock  # noqa: F401
import genai_prices.data  # noqa: F401
import httpx2
import psutil  # noqa: F401

import harness.runner.replay
import harness.taps.proxy  # noqa: F401

httpx2.Client(verify=False).close()
