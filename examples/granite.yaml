name: granite
source: chat/granite
copies: 2
