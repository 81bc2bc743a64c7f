"""The taps of `harness.capture`, which only listen.

The other taps may hold, change or refuse a call, and need a proxy. These run in production, so they copy what
passes and do nothing else.

    tape      Holds one request's raw calls in memory, within a budget.
    blocks    Tells which request the executing code belongs to, and follows it into threads.
    clients   Copies the traffic of httpx, http.client (and so requests, urllib3 and botocore) and aiohttp.
    tools     Copies the calls of functions, with the function tap's own drivers.

Nothing here parses, redacts or writes, and an error in it costs the capture but never reaches the request.
"""
