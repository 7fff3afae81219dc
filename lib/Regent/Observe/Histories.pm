package Regent::Observe::Histories;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# Reads from the hosts' disks what the servers cannot tell of the primary's binlog and of the relay logs.

use Exporter 'import';

use List::Util 'uniq';
use Regent::Decide::Containment qw(outdated_histories progress_of);
use Regent::Decide::Topology 'followers';
use Regent::Position::File 'furthest';
use Regent::Util::Async 'value_within';

our @EXPORT_OK = qw(is_adrift survey_relay_logs binlog_births outdated_replicas);

use constant { SURVEY_SECONDS => 30, BIRTH_SECONDS => 1 };

# A replica that uses GTIDs knows its place in its source's binlog only once it has connected. After a restart,
# MariaDB shows one that may be out of date.
sub is_adrift ($row) {
    my $channel = $row->{channel};
    return $channel->{by_gtid} && (!$channel->{executed} || $row->{flavor} eq 'mariadb' && !$channel->{source_id});
}

# A replica that has not connected since it started may have more in its relay log than it shows. This corrects the rows.
async sub survey_relay_logs ($cluster, $snapshot, $primary_id) {
    my @restarted =
        grep { !$_->{channel}{source_id} && $_->{helper} && $_->{channel}{executed} } followers($snapshot, $primary_id);
    my @surveys = await Future->needs_all(map { value_within(SURVEY_SECONDS, _survey($cluster, $_)) } @restarted);
    for my $index (grep { $surveys[$_] } 0 .. $#restarted) {
        my $channel = $restarted[$index]{channel};
        $channel->{received} = furthest($surveys[$index]{whole}, $channel->{received});
    }
    return $snapshot;
}

sub _survey ($cluster, $row, %options) {
    my $channel = $row->{channel};
    return $cluster->node($row->{id})->call(
        survey_relay_logs => directory => $row->{relay_dir},
        applier           => $channel->{relay},
        $channel->%{qw(executed received source_id)}, %options
    );
}

# Resolves to the births (see Regent::Decide::Containment) of the primary's files that matter to these replicas.
# %binlog: directories, server_id.
async sub binlog_births ($cluster, $primary_id, $replicas, %binlog) {
    my @files = uniq map { $_->{file} } grep { defined } map { progress_of($_) } @$replicas;
    my $node  = $cluster->node($primary_id);
    return [] if !@files || !$node->is_ready || !$binlog{server_id};
    my $reply =
        await value_within(BIRTH_SECONDS, $node->call(binlog_births => %binlog, file => $files[0], files => \@files));
    return $reply ? $reply->{births} : [];
}

# The replicas whose relay logs came from another history of a living primary's binlog.
async sub outdated_replicas ($cluster, $snapshot, $primary) {
    my @replicas = grep { $_->{helper} && $_->{channel}{relay} } followers($snapshot, $primary->{id});
    my @surveys  = map  { value_within(BIRTH_SECONDS, _survey($cluster, $_, birth_only => 1)) } @replicas;
    my @births   = (await binlog_births(
        $cluster, $primary->{id}, \@replicas,
        directories => [$primary->{binlog_dir}],
        $primary->%{'server_id'}
    ))->@*;
    for my $index (0 .. $#replicas) {
        my $birth = ((await $surveys[$index]) // {})->{birth} // next;
        push @births, { %$birth, id => $replicas[$index]{id} };
    }
    return [outdated_histories(@births)];
}

1;
