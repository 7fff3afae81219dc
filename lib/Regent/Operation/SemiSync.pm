package Regent::Operation::SemiSync;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# Sets up strict semi-sync, in an order that holds no commit up: the plugins, the ackers, and only then the primary.
# It takes no action lock on the primary, since a stalled MariaDB would then block the connection that frees it.

use parent 'Regent::Operation';

use Regent::Decide::SemiSync 'is_stalled';
use Regent::Decide::SemiSyncSetup qw(setup_due strict_semisync);
use Regent::Decide::Topology      qw(is_up row_of);
use Regent::Operation::Part::Owed 'note_lowering';
use Regent::Operation::Part::Reconnection 'enlist';
use Regent::Util::Async 'poll';
use Regent::Util::Error 'fail';

use constant ATTACH_SECONDS => 1;

sub kind          ($self) { return 'semisync' }
sub steps         ($self) { return qw(lock plugins enlist require) }
sub moves_primary ($self) { return 0 }

async sub _look ($self) {
    my $snapshot = $self->{snapshot} = await $self->bounded(10, $self->cluster->snapshot, 'the servers did not answer');
    my $primary  = $self->{primary}  = row_of($snapshot, $self->record->{primary});
    fail(refused => "$primary->{id} is no longer a writable primary") if !is_up($primary) || $primary->{read_only};
    return $self->{due} = setup_due($snapshot, $primary) // { plugins => [], ackers => [] };
}

async sub step_lock ($self) {
    my $due = await $self->_look;
    $self->record->{unsealed} = [map { $_->{id} } grep { $_->{sealed} } $due->{plugins}->@*];
    await $self->take_locks($self->{snapshot}, map { $_->{id} } $due->{ackers}->@*) if $due->{ackers}->@*;
    await $self->save;
    return;
}

# super_read_only keeps a plugin from being registered. read_only stays on meanwhile.
async sub step_plugins ($self) {
    my @rows = $self->{due}{plugins}->@* or return;
    for my $row (@rows) {
        my $server = $self->server($row->{id});
        await $server->unseal                          if $row->{sealed};
        await $server->load_semisync_plugin('source')  if !$row->{semisync}{available};
        await $server->load_semisync_plugin('replica') if !$row->{semisync}{can_acknowledge};
        await $server->forbid_writes(seal => 1)        if $row->{sealed};
    }
    $self->record->{unsealed} = [];
    await $self->save;
    return 'the semi-sync plugins are loaded on ' . _ids(@rows);
}

async sub step_enlist ($self) {
    my @rows = $self->{due}{ackers}->@* or return;
    for my $row (@rows) {
        $self->check_cancelled;
        await enlist($self->gate, $row, commits_wait => is_stalled($self->{primary}));
    }
    my $wanted = $self->{primary}{semisync}{clients} + @rows;
    my $server = $self->server($self->record->{primary});
    await poll(ATTACH_SECONDS, async sub { $self->check_cancelled; (await $server->semisync_clients) >= $wanted });
    await $self->_look;
    return _ids(@rows) . ' now acknowledge';
}

async sub step_require ($self) {
    return if !$self->{due}{requires};
    my ($id, $wanted) = ($self->record->{primary}, strict_semisync($self->cluster->config->get('semisync')));
    if ($self->{primary}{semisync}{acks} > $wanted->{acks}) {
        note_lowering($self->cluster, $id, $wanted);
        await $self->memory->save;
    }
    await $self->server($id)->set_semisync($wanted);
    $self->memory->set(owed => undef);
    return "each commit on $id waits for $wanted->{acks} of its replicas";
}

async sub undo ($self, $error) {
    for my $server (map { $self->server($_) } $self->record->{unsealed}->@*) {
        await $server->forbid_writes(seal => 1) if !await $server->is_writable;
    }
    return 'undone';
}

sub _ids (@rows) {
    return join ', ', map { $_->{id} } @rows;
}

1;
