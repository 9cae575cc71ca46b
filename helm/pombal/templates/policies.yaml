{{- if and .Values.disruptionBudget.enabled (gt (int .Values.replicas) 1) }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "pombal.name" . }}
  labels:
    {{- include "pombal.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      {{- include "pombal.members" . | nindent 6 }}
{{- end }}
{{- if .Values.networkPolicy.enabled }}
---
# Members dial RPCs and Streamr peers anywhere, so only what comes in is limited.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "pombal.name" . }}
  labels:
    {{- include "pombal.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "pombal.members" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{ port: 8080 }]
    - ports: [{ port: 7400 }]
      from:
        - podSelector:
            matchLabels:
              {{- include "pombal.release" . | nindent 14 }}
    {{- with .Values.networkPolicy.adminFrom }}
    - ports: [{ port: 7401 }]
      from: {{ toJson . }}
    {{- end }}
{{- end }}
