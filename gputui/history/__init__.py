"""What has failed, and what that says of parts, batches and sites. All of it is pure."""
