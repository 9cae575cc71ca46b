# For Traefik, other than releases 3.6.4 to 3.6.6, which refuse %2F by default.
# Start Traefik with --providers.kubernetesingress.allowEmptyServices=true, as its own chart does. Without that it answers
# 404 while there is no member's pod at all, and clients take a 404 for an empty history.
expose:
  kind: ingress
  ingressClassName: traefik
  annotations:
    traefik.ingress.kubernetes.io/router.entrypoints: websecure
    # A log would show who read what.
    traefik.ingress.kubernetes.io/router.observability.accesslogs: "false"
