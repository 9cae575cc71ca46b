# For Traefik, other than releases 3.6.4 to 3.6.6, which refuse %2F by default.
expose:
  kind: ingress
  ingressClassName: traefik
  annotations:
    traefik.ingress.kubernetes.io/router.entrypoints: websecure
    # A log would show who read what.
    traefik.ingress.kubernetes.io/router.observability.accesslogs: "false"
