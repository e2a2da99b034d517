"""gputui's timing hook. It runs inside jobs: Python 3.9, the standard library, and their torch.

Nothing is imported here, since every Python process of a job pays for it.
"""
