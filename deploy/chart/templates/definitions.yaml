{{- if (.Values.controller).installDefinitions }}
{{- $service := dict "kind" "InferenceService" "version" "v1beta1" "short" (list "isvc") "ready" ".status.conditions[?(@.type=='Ready')].status" "states" ".status.modelStatus.states" "status" ".status.modelStatus" }}
{{- $predictor := dict "kind" "Predictor" "version" "v1alpha1" "short" list "ready" ".status.available" "states" ".status" "status" ".status" }}
{{- range list $service $predictor }}
{{- if not ($.Capabilities.APIVersions.Has (printf "serving.kserve.io/%s/%s" .version .kind)) }}
---
# It takes any spec. The controller says in the status what is wrong with one.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: {{ lower .kind }}s.serving.kserve.io
  annotations:
    helm.sh/resource-policy: keep  # Removing it would delete the objects of every namespace.
spec:
  group: serving.kserve.io
  scope: Namespaced
  names: {kind: {{ .kind }}, plural: {{ lower .kind }}s, shortNames: {{ toJson .short }}}
  versions:
    - name: {{ .version }}
      served: true
      storage: true
      subresources: {status: {}}
      schema:
        openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}
      additionalPrinterColumns:
        - {name: Ready, type: string, jsonPath: {{ quote .ready }}}
        - {name: Active, type: string, jsonPath: {{ .states }}.activeModelState}
        - {name: Target, type: string, jsonPath: {{ .states }}.targetModelState}
        - {name: Transition, type: string, jsonPath: {{ .status }}.transitionStatus}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
{{- end }}
{{- end }}
{{- end }}
