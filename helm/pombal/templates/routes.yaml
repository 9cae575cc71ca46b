{{- $name := include "pombal.name" . }}
{{- $routes := include "pombal.routes" . | fromYaml }}
{{- if eq .Values.expose.kind "ingress" }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ include "pombal.name" . }}
  labels:
    {{- include "pombal.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.expose.annotations }}
spec:
  {{- with .Values.expose.ingressClassName }}
  ingressClassName: {{ . | quote }}
  {{- end }}
  tls:
    - hosts: {{ include "pombal.hosts" . }}
      {{- with include "pombal.tlsSecret" . }}
      secretName: {{ . | quote }}
      {{- end }}
  rules:
    {{- range $service, $hosts := $routes }}
    {{- range $hosts }}
    - host: {{ . }}
      http:
        paths:
          {{- if eq $service $name }}
          # Some controllers drop a path whose Service has no ready pod. Their 404 would pass for an empty history, so the
          # last path catches those requests, and a member answers them with 503.
          - { path: /streams, pathType: Prefix, backend: { service: { name: {{ $service }}, port: { name: api } } } }
          - { path: /capabilities, pathType: Prefix, backend: { service: { name: {{ $service }}, port: { name: api } } } }
          - { path: /, pathType: Prefix, backend: { service: { name: {{ $service }}-any, port: { name: api } } } }
          {{- else }}
          - { path: /, pathType: Prefix, backend: { service: { name: {{ $service }}, port: { name: api } } } }
          {{- end }}
    {{- end }}
    {{- end }}
{{- else if eq .Values.expose.kind "gateway" }}
{{- range $service, $hosts := $routes }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: {{ $service }}
  labels:
    {{- include "pombal.labels" $ | nindent 4 }}
  annotations: {{ toJson $.Values.expose.annotations }}
spec:
  parentRefs: {{ toJson $.Values.expose.gatewayParentRefs }}
  hostnames: {{ toJson $hosts }}
  rules:
    - backendRefs: [{ name: {{ $service }}, port: 80 }]
      # Downloads and WebSockets last long.
      timeouts: { request: 0s }
{{- end }}
{{- if .Values.expose.envoyGateway }}
{{- range $number, $parent := .Values.expose.gatewayParentRefs }}
---
# Otherwise Envoy Gateway answers each history URL with a redirect, which browsers do not follow in a preflight.
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: ClientTrafficPolicy
metadata:
  name: {{ $.Release.Namespace }}-{{ $name }}-{{ $number }}
  namespace: {{ $parent.namespace | default $.Release.Namespace | quote }}
  labels:
    {{- include "pombal.labels" $ | nindent 4 }}
spec:
  targetRefs:
    - {{ merge (pick $parent "name" "sectionName") (dict "group" "gateway.networking.k8s.io" "kind" "Gateway") | toJson }}
  path: { escapedSlashesAction: KeepUnchanged }
{{- end }}
{{- end }}
{{- end }}
{{- if .Values.tls.certManager.enabled }}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: {{ include "pombal.name" . }}
  labels:
    {{- include "pombal.labels" . | nindent 4 }}
spec:
  secretName: {{ include "pombal.tlsSecret" . | quote }}
  dnsNames: {{ include "pombal.hosts" . }}
  issuerRef: {{ toJson .Values.tls.certManager.issuerRef }}
{{- end }}
