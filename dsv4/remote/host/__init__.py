"""The agent that runs on the GPU host.

This package is sent with every run, since the tree may be any commit of any project and the host's interpreter may
have nothing installed. So it uses the standard library of Python 3.9 only, and never imports dsv4.
"""
