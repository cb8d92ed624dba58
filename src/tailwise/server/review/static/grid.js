// A grid that holds elements only for the rows in view, so that its cost does not depend on the number of images.

const MIN_TILE_WIDTH = 140;
const CAPTION_HEIGHT = 38;
const MARGIN = 8;
const OVERSCAN_ROWS = 1;

export class VirtualGrid {
  columnCount = 1;
  #items = [];
  #tiles = new Map();
  #tileWidth = MIN_TILE_WIDTH;

  constructor(viewport, createTile, updateTile) {
    Object.assign(this, { viewport, createTile, updateTile, content: viewport.firstElementChild });
    viewport.addEventListener("scroll", () => this.renderTiles());
    new ResizeObserver(() => this.renderTiles()).observe(viewport);
  }

  get #tileHeight() {
    return this.#tileWidth + CAPTION_HEIGHT;
  }

  get itemsPerPage() {
    return this.columnCount * Math.max(1, Math.floor(this.viewport.clientHeight / this.#tileHeight));
  }

  setItems(items) {
    this.#items = items;
    this.renderTiles();
  }

  scrollToIndex(index) {
    this.renderTiles();
    const top = Math.floor(index / this.columnCount) * this.#tileHeight;
    const minScroll = top + this.#tileHeight + 2 * MARGIN - this.viewport.clientHeight;
    this.viewport.scrollTop = Math.min(top, Math.max(this.viewport.scrollTop, minScroll));
    this.renderTiles();
  }

  renderTiles() {
    const { viewport } = this;
    if (!viewport.clientWidth) return;
    this.columnCount = Math.max(1, Math.floor((viewport.clientWidth - 2 * MARGIN) / MIN_TILE_WIDTH));
    this.#tileWidth = Math.floor((viewport.clientWidth - 2 * MARGIN) / this.columnCount);
    const height = this.#tileHeight;
    this.content.style.height = `${Math.ceil(this.#items.length / this.columnCount) * height + 2 * MARGIN}px`;
    const firstRow = Math.max(0, Math.floor(viewport.scrollTop / height) - OVERSCAN_ROWS);
    const endRow = Math.ceil((viewport.scrollTop + viewport.clientHeight) / height) + OVERSCAN_ROWS;
    const visible = this.#items.slice(firstRow * this.columnCount, endRow * this.columnCount);
    const visibleSet = new Set(visible);
    for (const [item, tile] of this.#tiles) {
      if (visibleSet.has(item)) continue;
      tile.querySelector("img").removeAttribute("src"); // Cancels a request that is still queued.
      tile.remove();
      this.#tiles.delete(item);
    }
    for (const [offset, item] of visible.entries()) {
      if (!this.#tiles.has(item)) this.#tiles.set(item, this.content.appendChild(this.createTile(item)));
      const index = firstRow * this.columnCount + offset;
      const tile = this.#tiles.get(item);
      tile.dataset.index = index;
      Object.assign(tile.style, {
        left: `${MARGIN + (index % this.columnCount) * this.#tileWidth}px`,
        top: `${MARGIN + Math.floor(index / this.columnCount) * height}px`,
        width: `${this.#tileWidth}px`,
        height: `${height}px`,
      });
      this.updateTile(tile, item, index);
    }
  }
}
