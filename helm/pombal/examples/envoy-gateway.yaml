# For Envoy Gateway. Put in your own Gateway and its HTTPS listener.
# A listener takes only one ClientTrafficPolicy. If it has one already, leave envoyGateway off, and add
# `path: { escapedSlashesAction: KeepUnchanged }` to that one.
expose:
  kind: gateway
  envoyGateway: true
  gatewayParentRefs:
    - { name: public, sectionName: https }
