# MassiveText as Gopher samples it (Rae et al. 2021, Table 2). The sizes are unconfirmed one by one, but they
# add up to the paper's total and give the epochs in Hoffmann et al. 2022, Table A1.
data:
  corpora:
    massiveweb: {weight: 48, tokens: 506e9}
    books: {weight: 27, tokens: 560e9}
    c4: {weight: 10, tokens: 182e9}
    news: {weight: 10, tokens: 676e9}
    github: {weight: 3, tokens: 422e9}
    wikipedia: {weight: 2, tokens: 4e9}
