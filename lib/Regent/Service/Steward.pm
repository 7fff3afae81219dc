package Regent::Service::Steward;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# Looks after a monitor's directory: keeps the reserve filled, tells of a full disk or a blocked log, and deals with a damaged state or journal.
#
# A damaged document is set aside, and never deleted, once it is known that nothing dangerous went with it. That is
# so if this process still holds its content, or if the servers show a whole cluster: then no primary is deposed,
# and no promotion is half done. Until then the cluster is not watched.

use Regent::Decide::Topology qw(is_up source_of);
use Regent::Service::Pruner;
use Regent::Service::Reminders 'remind';
use Regent::Service::Storage 'unreadable_documents';
use Regent::State::Store;
use Regent::Util::Async qw(delay failure_of now);
use Regent::Util::Error qw(error_code error_text);

use Class::Tiny 'watcher';

use constant { ROUND_SECONDS => 5, RETRY_SECONDS => 0.5, REFILL_SECONDS => 60 };

sub cluster ($self) { return $self->watcher->cluster }

# Resolves once the watcher can run, or is to stop.
async sub prepare ($self) {
    my $watcher = $self->watcher;
    $self->_keep_room;

    # A state of a later format, or of another user, ends the monitor.
    my $error = await failure_of($self->cluster->store->get('state'));
    die $error if $error && error_code($error) ne 'damaged';

    until ($watcher->stopping || await $self->_mend_documents) {
        $watcher->state('damaged');
        await delay(RETRY_SECONDS);
    }
    return $watcher->state('starting');
}

async sub run ($self) {
    my $watcher = $self->watcher;
    while (1) {
        await delay(ROUND_SECONDS);
        last if $watcher->stopping;
        await remind($watcher->manager);
        next if $watcher->manager->is_moving_primary;
        $self->_keep_room;
        await $self->_prune if await $self->_mend_documents;
    }
    return;
}

async sub _prune ($self) {
    my $error = await failure_of(Regent::Service::Pruner->new(watcher => $self->watcher)->prune);
    return $self->cluster->alert(pruning => $error && 'the history cannot be pruned: ' . error_text($error));
}

sub _keep_room ($self) {
    my ($cluster, $store) = ($self->cluster, $self->cluster->store);
    my $trouble = $store->write_trouble;
    $cluster->alert(store => $trouble);
    $cluster->alert(log   => scalar $cluster->log->trouble);
    $cluster->alerts->set_all('set_aside') if !$store->files_set_aside;

    # Trying takes all of a small disk for a moment.
    return                                    if $trouble || now < ($self->{refill_at} // 0);
    $self->{refill_at} = now + REFILL_SECONDS if !$store->reserve->fill;
    return;
}

# Resolves to whether the state and the journal can both be read now.
async sub _mend_documents ($self) {
    my %obstacle;
    for my $document (await unreadable_documents($self->cluster->store)) {
        my $obstacle =
            await $self->_mend(@$document{qw(name error)})->else(sub ($error, @) { Future->done(error_text($error)) });
        $obstacle{ $document->{name} } = $obstacle if $obstacle;
    }
    $self->cluster->alert("damaged $_" => $obstacle{$_}) for qw(state journal);
    return !%obstacle;
}

# Resolves to what stands in the way, or to nothing.
async sub _mend ($self, $name, $error) {
    my ($cluster, $store) = ($self->cluster, $self->cluster->store);
    my $damage = error_text($error);
    return "no failover: $damage"                                  if error_code($error) ne 'damaged';
    return $self->_tell($name, 'was replaced by the copy in etcd') if await $store->restore($name);

    my $doubt = $self->_is_remembered($name) ? undef : _why_not_whole(await $cluster->snapshot);
    return "no failover: $damage. Regent goes on by itself once every server is up and follows one primary; now $doubt"
        if $doubt;

    # Reading the servers took time, in which the document may have been written anew.
    return if !grep { $_->{name} eq $name } await unreadable_documents($store);
    return await $self->_set_aside($name);
}

async sub _set_aside ($self, $name) {
    my ($cluster, $store) = ($self->cluster, $self->cluster->store);
    my $is_remembered = $self->_is_remembered($name);
    my $was_paused    = $name eq 'state' && (eval { $store->text_of($name) } // '') =~ /"paused"\s*:\s*\{/;
    my $kept          = await $store->set_aside($name);
    if ($is_remembered) {
        await $cluster->memory->save if $name eq 'state';
        return $self->_tell($name, "is kept as $kept. Nothing was lost with it");
    }

    # To act in the middle of somebody's maintenance is worse than to wait for them.
    await $store->put(state => { paused => { reason => "the damaged $kept shows a pause" } }) if $was_paused;
    my $lost = Regent::State::Store::held_in($name);
    return $self->_tell($name,
        "is kept as $kept. Every server follows one primary, so Regent goes on. Lost with it: $lost");
}

sub _tell ($self, $name, $outcome) {
    my $cluster = $self->cluster;
    $cluster->alert("set_aside $name" => $cluster->store->file_of($name) . " was damaged, and $outcome");
    return;
}

sub _is_remembered ($self, $name) {
    my ($watcher, $manager) = ($self->watcher, $self->watcher->manager);
    return 0 if $watcher->state ne 'watching';
    return $name eq 'state' || !$manager->has_journal && !$manager->operation;
}

sub _why_not_whole ($snapshot) {
    my @rows = $snapshot->{servers}->@*;
    my ($away) = grep { !is_up($_) } @rows;
    return "$away->{id} cannot be reached" if $away;

    my @writable = grep { !$_->{read_only} && !_is_replicating($_) } @rows;
    return 'no primary is writable'                                    if !@writable;
    return join(' and ', map { $_->{id} } @writable) . ' are writable' if @writable > 1;

    my %row     = map { $_->{id} => $_ } @rows;
    my $primary = $writable[0];
    for my $replica (grep { $_ != $primary } @rows) {
        my $top = $replica;

        # Up through any tiers; the count ends a ring.
        for (@rows) { $top = $row{ source_of($top) } if $top && _is_replicating($top) }
        return "$replica->{id} does not replicate from $primary->{id}" if ($top // 0) != $primary;
    }
    return;
}

sub _is_replicating ($row) {
    my $channel = $row->{channel};
    return $channel && !$channel->{on_feed} && $channel->{receiver} eq 'running' && $channel->{applier} eq 'running';
}

1;
