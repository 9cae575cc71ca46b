# For Envoy Gateway. Put in your own Gateway and its HTTPS listener.
# A listener takes only one ClientTrafficPolicy. If it has one already, leave envoyGateway off, and add
# `path: { escapedSlashesAction: KeepUnchanged }` to that one.
# Set routingType: Service in the Gateway's EnvoyProxy, so that a member without a quorum still hears publishers.
expose:
  kind: gateway
  envoyGateway: true
  gatewayParentRefs:
    - { name: public, sectionName: https }
