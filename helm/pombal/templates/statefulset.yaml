{{- $replicas := ternary 0 .Values.replicas (or .Values.restore.enabled .Values.recover.enabled) }}
{{- $pod := include "pombal.memberPod" . }}
{{- with lookup "apps/v1" "StatefulSet" .Release.Namespace (include "pombal.name" .) }}
{{- if not (or $.Values.restartWhileUnready (eq (dig "metadata" "annotations" "checksum/pod" "" .) (sha256sum $pod))) }}
{{- include "pombal.requireSafeRestart" (list $ (min $replicas .spec.replicas)) }}
{{- end }}
{{- end }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ include "pombal.name" . }}
  labels:
    {{- include "pombal.labels" . | nindent 4 }}
  annotations:
    checksum/pod: {{ sha256sum $pod | quote }}
spec:
  replicas: {{ $replicas }}
  serviceName: {{ include "pombal.name" . }}-peers
  # No member is ready without a quorum, so they cannot be started one after another.
  podManagementPolicy: Parallel
  minReadySeconds: 10
  persistentVolumeClaimRetentionPolicy: { whenDeleted: Retain, whenScaled: Retain }
  selector:
    matchLabels:
      {{- include "pombal.members" . | nindent 6 }}
  template:
    {{- $pod | nindent 4 }}
  volumeClaimTemplates:
    - apiVersion: v1
      kind: PersistentVolumeClaim
      metadata:
        name: data
      spec:
        {{- include "pombal.claimSpec" . | nindent 8 }}
