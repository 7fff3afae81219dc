package Regent::State::Memory;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

use Regent::Util::Async qw(now wall_time);
use Regent::Util::Json 'to_json';

use Class::Tiny qw(store), { data => sub { _blank() } };

# Positions change all the time; they alone are worth a synced write only this often.
use constant POSITION_SECONDS => 30;

my @FACTS = qw(
    flavor version release server_id uuid started_at gtid_mode log_bin log_updates sync_binlog flush_at_commit
    datadir binlog_dir pid_file encrypted_logs binlog_filters semisync events event_scheduler
);

sub _blank () {
    return { number => 0, samples => [], map { $_ => {} } qw(servers processes deposed behind persisted witnessing) };
}

sub server ($self, $id) { return $self->data->{servers}{$id} }

# What the helper needs to recognise a server's process.
sub process_of ($self, $id) {
    my $known = $self->server($id) // {};
    return (process => $self->data->{processes}{$id}, $known->%{qw(pid_file datadir)});
}

sub is_paused ($self) {
    my $paused = $self->data->{paused};
    return $paused && (!$paused->{until} || $paused->{until} > wall_time);
}

async sub load ($self) {
    my $stored = await $self->store->get('state');
    return $self->data({ _blank()->%*, ($stored // {})->%* });
}

sub save ($self) {
    @$self{qw(saved_at changed)} = (now, 0);
    return $self->store->put(state => $self->data);
}

sub save_if_due ($self) {
    return $self->{changed} || now > ($self->{saved_at} // 0) + POSITION_SECONDS ? $self->save : Future->done;
}

sub set ($self, %values) {
    my $data = $self->data;
    $self->{changed} ||= to_json({ $data->%{ keys %values } }) ne to_json(\%values);
    @$data{ keys %values } = values %values;
    return;
}

sub set_process ($self, $id, $process) {
    return $self->set(processes => { $self->data->{processes}->%*, $id => $process });
}

sub mark ($self, $list, $id, $entry) {
    my %entries = ($self->data->{$list}->%*, $id => $entry);
    delete $entries{$id} if !$entry;
    return $self->set($list => \%entries);
}

# Only while the primary answers: after its failure, what matters is how things stood before.
sub remember ($self, $snapshot, $primary) {
    my $data = $self->data;
    $self->set(samples => [], owed => undef, closed => undef) if $primary->{id} ne ($data->{primary} // '');
    $self->set(primary => $primary->{id});
    $self->_remember_row($_) for grep { $_->{state} eq 'up' } $snapshot->{servers}->@*;
    $self->_sample($snapshot, $primary);

    # The guard closes a primary for a while; that is not the operator's wish.
    $self->set(was_open => $primary->{read_only} ? 0 : 1) if !$primary->{read_only} || !$data->{guard};

    # Semi-sync vouches only for what was written since it last fell back, changed, or lost an acker to a restart.
    my $arrangement = join ' ', $primary->{id},
        map({ $_ // '' } $primary->{semisync}->@{qw(active timeout waits_alone acks fallbacks)}),
        map { $data->{servers}{$_}{started_at} } sort keys $data->{servers}->%*;
    $self->set(arrangement => $arrangement, assured_from => $primary->{binlog})
        if $arrangement ne ($data->{arrangement} // '');
    return;
}

sub remember_restart ($self, $row) {
    $self->server($row->{id})->{started_at} = $row->{started_at};
    return $self->{changed} = 1;
}

sub _remember_row ($self, $row) {
    my $before  = $self->server($row->{id}) // {};
    my $channel = $row->{channel} && $row->{channel}{on_feed} ? $before->{channel} : $row->{channel};
    my $after   = { $row->%{ @FACTS, qw(id binlog gtids) }, channel => $channel };
    $after->{events} //= $before->{events};
    $self->{changed} ||= _signature($before) ne _signature($after);
    $self->data->{servers}{ $row->{id} } = $after;
    return;
}

sub _signature ($row) { return to_json([@$row{@FACTS}, $row->{channel} && $row->{channel}{source}]) }

# The newest position of the primary that is older than max_loss, and a few since.
sub _sample ($self, $snapshot, $primary) {
    my ($samples, $time, $limit) = ($self->data->{samples}, $snapshot->{time}, $snapshot->{settings}{max_loss});
    $self->data->{last_contact} = $time;
    return if $limit eq 'off' || !$primary->{binlog};
    push @$samples, [$time, $primary->{binlog}] if !@$samples || $time - $samples->[-1][0] >= $limit / 20;
    shift @$samples while @$samples > 1 && $samples->[1][0] <= $time - $limit;
    return;
}

1;

__END__

=head1 NAME

Regent::State::Memory - what Regent knows about a cluster beyond what the servers can tell now

=head1 DESCRIPTION

The C<state> document. It holds no secret.

    primary, was_open     the primary's id, and whether it took writes
    servers, processes    each server's row and process as last seen
    last_contact, samples the primary's recent positions, for max_loss
    assured_from          where the present semi-sync arrangement began
    number                the last promotion number
    deposed, behind       former primaries, and replicas not yet attached: id => { operation }
    closed                an operation left the primary read-only; it is to be reopened
    owed                  semi-sync settings to put back once enough ackers are attached
    guard                 the lease of the armed guard
    witnessing            replicas whose receiver is being restarted to test the primary
    persisted             servers on which Regent persisted read-only
    paused, last_failover, schedule

=cut
