"""SSH connections, agent streams, and the collector process that holds them."""

import warnings

# asyncssh still names ciphers that cryptography is retiring; operators can do nothing about it.
warnings.filterwarnings("ignore", module=r"asyncssh\.crypto")
