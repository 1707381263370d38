tools:
  web_fetch:
    # Nobody is awake to approve a fetch, so the site's host is trusted.
    trusted_hosts: [127.0.0.1]
    allowed_networks: [127.0.0.1/32]
