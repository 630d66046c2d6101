"""Coaches a classifier on feature vectors, as a scikit-learn estimator. The digits' pixels stand in for embeddings."""

from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split

from coaching_jax.sklearn import CoachingClassifier

LABELED = 50

features, labels = load_digits(return_X_y=True)
train, test, train_labels, test_labels = train_test_split(features, labels, random_state=0)
few_labels = train_labels.copy()
few_labels[LABELED:] = -1

coached = CoachingClassifier().fit(train, few_labels)
alone = LogisticRegression(max_iter=1000).fit(train[:LABELED], train_labels[:LABELED])
print(f"Test accuracy: {coached.score(test, test_labels):.1%}")
print(f"From the labels alone: {alone.score(test, test_labels):.1%}")
