"""This directory is on the job's PYTHONPATH, so it contains nothing that could shadow a user module."""
