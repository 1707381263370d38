tools:
  mcp:
    - name: oncall
      command: python
      args: [pager.py]
      tools:
        recent_deploys: {effect: read}
        # A page that waited for approval would wake nobody.
        page: {approval: none}
