import type * as schema from '@grafana/schema';
import type * as barchart from '@grafana/schema/dist/esm/raw/composable/barchart/panelcfg/x/BarChartPanelCfg_types.gen';
import type * as heatmap from '@grafana/schema/dist/esm/raw/composable/heatmap/panelcfg/x/HeatmapPanelCfg_types.gen';
import type * as stat from '@grafana/schema/dist/esm/raw/composable/stat/panelcfg/x/StatPanelCfg_types.gen';
import type * as table from '@grafana/schema/dist/esm/raw/composable/table/panelcfg/x/TablePanelCfg_types.gen';
import type * as timeseries from '@grafana/schema/dist/esm/raw/composable/timeseries/panelcfg/x/TimeSeriesPanelCfg_types.gen';

// JSON holds an enum's value, not its member.
export type AsJson<T> = T extends string ? `${T}` : T extends object ? { [K in keyof T]: AsJson<T[K]> } : T;

// A query's fields belong to its data source. Prometheus keeps an annotation's beside Grafana's own.
type Annotation = Omit<schema.AnnotationQuery, 'target'> & {
  target?: schema.DataQuery & Record<string, unknown>;
  expr?: string;
  titleFormat?: string;
  step?: string;
};

export type Dashboard = AsJson<Omit<schema.Dashboard, 'annotations'> & { annotations: { list: Annotation[] } }>;

export type Options = AsJson<{
  barchart: barchart.Options;
  heatmap: heatmap.Options;
  stat: stat.Options;
  table: table.Options;
  timeseries: timeseries.Options;
}>;

export type Custom = AsJson<{
  barchart: barchart.FieldConfig;
  table: table.FieldConfig;
  timeseries: timeseries.FieldConfig;
}>;
