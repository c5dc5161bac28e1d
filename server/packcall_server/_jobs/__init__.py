"""Calls that belong to no connection. A keyed call is a job whose id follows from its key, and whose caller waits.

requests.py turns requests into jobs and answers them; table.py has each job from its claim to its expiry.
"""
