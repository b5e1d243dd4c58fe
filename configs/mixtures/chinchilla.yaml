# Gopher's corpora with Chinchilla's weights (Hoffmann et al. 2022, Table A1). Wikipedia's size is rounded, so
# it gets 3.5 epochs here and 3.40 in the paper.
data:
  corpora:
    massiveweb: {weight: 45, tokens: 506e9}
    books: {weight: 30, tokens: 560e9}
    c4: {weight: 10, tokens: 182e9}
    news: {weight: 10, tokens: 676e9}
    github: {weight: 4, tokens: 422e9}
    wikipedia: {weight: 1, tokens: 4e9}
