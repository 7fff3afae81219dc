package Regent::Service::Pruner;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# Removes the records that history_keep leaves out, while the watcher has nothing else to do.

use Regent::State::History;
use Regent::Util::Async 'delay';
use Regent::Util::Json 'to_json';

use Class::Tiny 'watcher';

# Each removal waits for the disk.
use constant { MOST_IN_A_ROUND => 100, PAUSE_SECONDS => 0.005 };

async sub prune ($self) {
    my $cluster = $self->watcher->cluster;
    my $keep    = $self->watcher->setting('history_keep');
    return if $keep eq 'all' || !$self->_is_calm;

    my %is_needed = map  { $_ => 1 } await $self->_needed_ids;
    my @surplus   = grep { !$is_needed{$_} } await $cluster->history->ids_before_newest($keep);
    for my $id (splice @surplus, 0, MOST_IN_A_ROUND) {
        last if !$self->_is_calm;
        await $cluster->history->remove($id);
        await delay(PAUSE_SECONDS);
    }
    return;
}

sub _is_calm ($self) {
    my $watcher = $self->watcher;
    return 0 if $watcher->state ne 'watching' || $watcher->doubt || $watcher->stopping;
    return !$watcher->manager->operation && !$watcher->manager->has_journal;
}

# A rejoin needs the record of the failover that deposed its server. After a crash, the stored memory is what counts.
async sub _needed_ids ($self) {
    my $cluster = $self->watcher->cluster;
    my $stored  = await $cluster->store->get('state');
    my $text    = to_json([$stored, $cluster->memory->data]);
    return $text =~ /${\ Regent::State::History::ID}/g;
}

1;
