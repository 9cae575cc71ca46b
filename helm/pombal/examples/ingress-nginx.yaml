# For ingress-nginx. Add no rewrite-target, which would change the paths.
expose:
  kind: ingress
  ingressClassName: nginx
  annotations:
    # A client may pause a download for this long.
    nginx.ingress.kubernetes.io/proxy-read-timeout: "180"
    nginx.ingress.kubernetes.io/proxy-send-timeout: "180"
    # Otherwise the controller may write private history to its own disk.
    nginx.ingress.kubernetes.io/proxy-buffering: "off"
    # A log would show who read what.
    nginx.ingress.kubernetes.io/enable-access-log: "false"
