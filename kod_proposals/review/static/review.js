// Selects cards, posts corrections, and keeps the page up to date. The server renders all HTML.

const POLL_INTERVAL_MS = 3000;
const SEARCH_DEBOUNCE_MS = 150;
const MESSAGE_DURATION_MS = 6000;
const DOUBLE_CLICK_INTERVAL_MS = 500;
const CARD_SELECTOR = "main li[tabindex]";

const querySelector = (selector, root = document) => root.querySelector(selector);
const querySelectorAll = (selector, root = document) => [...root.querySelectorAll(selector)];
const parseHtml = text => new DOMParser().parseFromString(text, "text/html");
const getCards = () => querySelectorAll(CARD_SELECTOR);
const getCheckbox = card => querySelector(":scope > input", card); // Null for a pair of duplicates.
const getSelectedCards = () => getCards().filter(card => getCheckbox(card)?.checked);
const getFocusedCard = () => document.activeElement.closest(CARD_SELECTOR);

const baseUrl = document.body.dataset.baseUrl;
const searchInput = querySelector("[type=search]");

let anchorCardId = null; // The fixed end of a range selection.
let isActionRunning = false;
let latestRefreshNumber = 0;
let lastPairClickTimeMs = -Infinity;
let searchTimer;
let messageTimer;

// Selection

function setSelected(cards, isSelected) {
  for (const checkbox of cards.map(getCheckbox)) {
    if (checkbox) checkbox.checked = isSelected;
  }
  const selectedCount = getSelectedCards().length;
  querySelector("#actions").hidden = selectedCount === 0;
  querySelector("#selected").textContent = `${selectedCount} selected`;
  for (const button of querySelectorAll("[data-min-selection]")) {
    button.disabled = selectedCount < Number(button.dataset.minSelection);
  }
  for (const card of getCards()) setHighlighted(card.dataset.id, false);
}

// With `isRange`, applies to all cards from the anchor to `card`. Then `card` becomes the anchor.
function updateSelection(card, isSelected, isRange) {
  const cards = getCards();
  const anchorIndex = cards.findIndex(({ id }) => id === anchorCardId);
  const cardIndex = cards.indexOf(card);
  if (isRange && anchorIndex >= 0) {
    setSelected(cards.slice(Math.min(anchorIndex, cardIndex), Math.max(anchorIndex, cardIndex) + 1), isSelected);
  } else {
    setSelected([card], isSelected);
  }
  anchorCardId = card.id;
}

function toggleSelection(card, isRange) {
  updateSelection(card, !getCheckbox(card).checked, isRange);
}

// Highlights a card together with its map marker. The marker of a selected card stays highlighted.
function setHighlighted(candidateId, isHighlighted) {
  const card = querySelector(`#id${candidateId}`);
  const isSelected = Boolean(card && getCheckbox(card).checked);
  card?.classList.toggle("lit", isHighlighted);
  querySelector(`#spot${candidateId}`)?.classList.toggle("lit", isHighlighted || isSelected);
}

function moveFocus(arrowKey, extendsSelection) {
  const cards = getCards();
  const currentCard = getFocusedCard();
  const columnCount = cards.filter(card => card.offsetTop === cards[0].offsetTop).length;
  const indexOffset = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columnCount, ArrowDown: columnCount }[arrowKey];
  const nextCard = currentCard ? cards[cards.indexOf(currentCard) + indexOffset] : cards[0];
  nextCard?.focus();
  if (nextCard && currentCard && extendsSelection) {
    anchorCardId = currentCard.id;
    updateSelection(nextCard, true, true);
  }
}

// Messages and dialogs

function showMessage(text, { isError = false } = {}) {
  const message = querySelector("#message");
  message.textContent = text.charAt(0).toUpperCase() + text.slice(1);
  message.classList.toggle("error", isError);
  clearTimeout(messageTimer);
  messageTimer = setTimeout(() => message.replaceChildren(), MESSAGE_DURATION_MS);
}

function showConnectionError() {
  showMessage("kod review does not answer at this address any more", { isError: true });
}

function updateUndoButton() {
  const button = querySelector("[data-action=undo]");
  button.title = querySelector("main").dataset.undo;
  button.disabled = !button.title;
}

// Resolves to whether the user confirmed.
function showDialog(dialog) {
  dialog.returnValue = "";
  dialog.showModal();
  querySelector("input", dialog)?.select();
  return new Promise(resolve => {
    dialog.onclose = () => resolve(dialog.returnValue === "yes");
  });
}

// Resolves to the name, or to null if the user cancelled.
async function promptForName(title, note, defaultName) {
  const dialog = querySelector("#name-dialog");
  const input = querySelector("input", dialog);
  querySelector("span", dialog).textContent = title;
  querySelector(".note", dialog).textContent = note;
  input.value = defaultName;
  return (await showDialog(dialog)) ? input.value : null;
}

// Resolves to the `name` field of `action`: empty if the action needs none, or null if the user cancelled.
async function getNameField(action, targets) {
  const names = [...new Set(targets.map(target => target.dataset.name).filter(Boolean))];
  if (action === "rename") {
    const note = "With no name, the recogniser is asked again.";
    return promptForName(`Name ${describeTargets(targets)}`, note, names[0] ?? "");
  }
  if (action === "merge" && names.length > 1) {
    return promptForName("Name the merged object", `They are called: ${names.join(", ")}`, names[0]);
  }
  return "";
}

// If the server rejects the ids, the dialog shows its error message instead of the preview.
async function confirmForget(targets) {
  const dialog = querySelector("#forget-dialog");
  querySelector("b", dialog).textContent = `Forget ${describeTargets(targets)}?`;
  const query = new URLSearchParams(targets.map(target => ["id", target.dataset.id]));
  const response = await fetch(`${baseUrl}forget-preview?${query}`);
  checkAuthorised(response);
  const page = parseHtml(await response.text());
  querySelector("#forget-preview").replaceChildren(...(querySelector("main", page) ?? page.body).childNodes);
  return showDialog(dialog);
}

function describeTargets(targets) {
  return targets.length === 1 ? `object ${targets[0].dataset.id}` : `${targets.length} objects`;
}

// Requests

async function fetchText(url) {
  const response = await fetch(url);
  return response.text();
}

function checkAuthorised(response) {
  if (response.status === 403) throw new Error("The server has restarted with a new secret.");
}

// Replaces <main>, and keeps the selection and the focus. Set `reloadImages` if images may have been redacted.
async function refreshPage({ reloadImages = false } = {}) {
  latestRefreshNumber += 1;
  const refreshNumber = latestRefreshNumber;
  const newMain = querySelector("main", parseHtml(await fetchText(location.href)));
  if (refreshNumber !== latestRefreshNumber || !newMain) return;

  const selectedIds = new Set(getSelectedCards().map(card => card.id));
  const focusedCard = getFocusedCard();
  const focusedIndex = getCards().indexOf(focusedCard);
  if (reloadImages) addCacheBusters(newMain);
  else reuseLoadedImages(newMain);
  querySelector("main").replaceWith(newMain);

  const cards = getCards();
  setSelected(cards.filter(card => selectedIds.has(card.id)), true);
  if (focusedCard) {
    const nextFocusedCard = document.getElementById(focusedCard.id) ?? cards[focusedIndex] ?? cards.at(-1);
    nextFocusedCard?.focus({ preventScroll: true });
  }
  updateUndoButton();
}

function addCacheBusters(newMain) {
  for (const image of querySelectorAll("img", newMain)) {
    image.setAttribute("src", `${image.getAttribute("src")}?${newMain.dataset.revision}`);
  }
}

function reuseLoadedImages(newMain) {
  const loadedImages = new Map(querySelectorAll("main img").map(image => [image.getAttribute("src"), image]));
  for (const image of querySelectorAll("img", newMain)) {
    const url = image.getAttribute("src");
    if (loadedImages.has(url)) image.replaceWith(loadedImages.get(url));
    loadedImages.delete(url); // An element can have only one position.
  }
}

// Returns the detail page's object, the button's pair of duplicates, the selected cards, or the focused card.
function getActionTargets(button) {
  const detailObject = querySelector("#object");
  if (detailObject) return [detailObject];
  const pair = button.closest("li");
  if (pair) return querySelectorAll("[data-id]", pair);
  const selectedCards = getSelectedCards();
  if (selectedCards.length) return selectedCards;
  const focusedCard = getFocusedCard();
  return focusedCard?.dataset.id ? [focusedCard] : [];
}

function postAction(action, targets, name) {
  const form = new URLSearchParams({ name });
  for (const target of targets) form.append("id", target.dataset.id);
  for (const card of getSelectedCards()) {
    if (card.dataset.view) form.append("view", card.dataset.view);
  }
  return fetch(`${baseUrl}do/${action}`, { method: "POST", body: form });
}

async function runAction(action, targets) {
  if (!targets.length && action !== "undo") {
    showMessage("select an object first", { isError: true });
    return;
  }
  if (action === "forget" && !(await confirmForget(targets))) return;
  const name = await getNameField(action, targets);
  if (name === null) return;

  const response = await postAction(action, targets, name);
  const description = await response.text();
  checkAuthorised(response);
  if (response.ok && action === "forget" && querySelector("#object")) {
    location.replace(baseUrl);
    return;
  }
  if (response.ok) setSelected(getCards(), false);
  await refreshPage({ reloadImages: action === "forget" });
  showMessage(description, { isError: !response.ok });
}

// A selection suspends the refreshes, because new objects from a running robot would move the selected cards.
function canAutoRefresh() {
  return !document.hidden && !isActionRunning && !getSelectedCards().length;
}

async function pollRevision() {
  try {
    if (canAutoRefresh()) {
      const revision = await fetchText(`${baseUrl}revision`);
      if (revision !== querySelector("main").dataset.revision && canAutoRefresh()) await refreshPage();
    }
  } catch {
    showConnectionError();
  }
  setTimeout(pollRevision, POLL_INTERVAL_MS);
}

// Event handlers

async function handleActionButton(button) {
  const { action } = button.dataset;
  if (action === "clear") {
    setSelected(getCards(), false);
  } else if (!isActionRunning) {
    isActionRunning = true;
    await runAction(action, getActionTargets(button)).catch(showConnectionError);
    isActionRunning = false;
  }
}

// An action can finish between the two clicks of a double click, and move the next pair's button under the pointer.
// `detail` counts the clicks: it is 0 for the keyboard, and can stay 1 for repeated taps.
function isRepeatedClick(event) {
  if (event.detail === 0 || !event.target.closest("li")) return event.detail > 1;
  const intervalMs = event.timeStamp - lastPairClickTimeMs;
  lastPairClickTimeMs = event.timeStamp;
  return event.detail > 1 || intervalMs < DOUBLE_CLICK_INTERVAL_MS;
}

function handleClick(event) {
  const { target } = event;
  const button = target.closest("[data-action]");
  const marker = target.closest(".plan a");
  const markerCard = marker && querySelector(`#${marker.id.replace("spot", "id")}`);
  const card = target.closest(CARD_SELECTOR);
  const checkbox = card && getCheckbox(card);
  const isSelecting = event.shiftKey || getSelectedCards().length > 0;
  if (button) {
    if (!isRepeatedClick(event)) handleActionButton(button);
  } else if (markerCard) {
    event.preventDefault();
    markerCard.focus({ focusVisible: true });
  } else if (target === checkbox) {
    updateSelection(card, checkbox.checked, event.shiftKey);
    card.focus();
  } else if (checkbox && (isSelecting || !target.closest("a"))) {
    event.preventDefault();
    toggleSelection(card, event.shiftKey);
  }
}

function handleHoverOrFocus({ target, type }) {
  const candidateId = target.closest?.("#candidates > li, .plan a")?.id.replace(/\D+/, "");
  if (candidateId) setHighlighted(candidateId, type === "mouseover" || type === "focusin");
}

// Prefers the focused card's own control to the page's.
function findShortcutControl(key, focusedCard) {
  const selector = `[data-key="${CSS.escape(key)}"]`;
  const cardControl = focusedCard && querySelector(selector, focusedCard);
  return cardControl ?? querySelectorAll(selector).find(control => !control.closest("li"));
}

// Returns whether the key is a shortcut in the current context.
function runShortcut(event) {
  const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
  const card = getFocusedCard();
  if (event.target === searchInput) {
    if (key !== "ArrowDown") return false;
    getCards()[0]?.focus();
  } else if (event.ctrlKey || event.metaKey) {
    if (key !== "z") return false;
    querySelector("[data-action=undo]").click();
  } else if (key === "/") {
    searchInput.select();
    searchInput.focus();
  } else if (key === "a") {
    setSelected(getCards(), true);
  } else if (key.startsWith("Arrow") && getCards().length) {
    moveFocus(key, event.shiftKey);
  } else if (key === " " && event.target === card && getCheckbox(card)) {
    toggleSelection(card, event.shiftKey);
  } else if (key === "Enter" && event.target === card && card.dataset.id) {
    location.assign(querySelector("a", card).href);
  } else {
    const control = findShortcutControl(key, card);
    if (!control) return false;
    if (!event.repeat) control.click();
  }
  return true;
}

function handleKeyDown(event) {
  if (querySelector("dialog[open]") || event.altKey) return;
  if (runShortcut(event)) event.preventDefault();
}

function handleSearchInput() {
  if (!querySelector("#candidates")) return;
  clearTimeout(searchTimer);
  searchTimer = setTimeout(() => {
    history.replaceState(null, "", `?${new URLSearchParams({ name: searchInput.value })}`);
    refreshPage().catch(showConnectionError);
  }, SEARCH_DEBOUNCE_MS);
}

document.addEventListener("click", handleClick);
document.addEventListener("keydown", handleKeyDown);
for (const eventType of ["mouseover", "mouseout", "focusin", "focusout"]) {
  document.addEventListener(eventType, handleHoverOrFocus);
}
searchInput.addEventListener("input", handleSearchInput);

setSelected([], false);
updateUndoButton();
setTimeout(pollRevision, POLL_INTERVAL_MS);
