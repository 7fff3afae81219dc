package Regent::Command::Abort;

use v5.26;
use warnings;
use experimental 'signatures';

use parent 'Regent::Command';

use Regent::Operation::Report qw(plan_lines report_subject summary_lines);
use Regent::Service::Control;
use Regent::Util::Async 'poll';
use Regent::Util::Error 'fail';

use constant UNDO_SECONDS => 60;

sub flags           ($self) { return qw(yes|y dry-run json) }
sub changes_cluster ($self) { return 1 }

# A journal can be given up while another manager has the servers.
sub take_charge ($self, $cluster) { return $cluster->lock->acquire->else_done->get }

sub run ($self) {
    my $store = $self->cluster->store;
    my $pid   = !Regent::Service::Control->reach($self->config->state_directory) && $store->claiming_command;
    my $plan =
        $pid
        ? { refusals => [], actions => ["interrupt the Regent command with process id $pid"] }
        : $self->request(action => 'abort', dry_run => 1)->{plan};
    if ($self->option('dry-run')) {
        $self->print_result($plan, plan_lines($plan));
        return 0;
    }
    $self->confirm('Abort it?', plan_lines($plan)) if !$self->option('yes');
    my $result =
        $pid ? $self->_interrupt($store, $pid) : $self->request(action => 'abort', operation => $plan->{operation});
    my $record = $result->{operation};
    $self->print_result($result, $record ? (report_subject($self->config->name, $record), summary_lines($record)) : (),
        $result->{standing});
    return 0;
}

# With no monitor, an operation runs inside the command that asked for it.
sub _interrupt ($self, $store, $pid) {
    my $is_running = sub () { ($store->claiming_command // 0) == $pid };
    kill INT => $pid if $is_running->();
    poll(UNDO_SECONDS, sub () { Future->done(!$is_running->()) })->get
        or fail(refused => "process $pid does not end. End it with 'kill -9 $pid', and run 'regent abort' again");
    return {
        standing => q{The command has ended. 'regent history last' says how, and 'regent status' how things stand.} };
}

1;

__END__

=head1 NAME

regent abort - stop the running operation, or give up one that is stuck

=head1 SYNOPSIS

  regent abort [--conf FILE] [--yes] [--dry-run] [--json]

=head1 DESCRIPTION

Stops the operation that C<regent status> shows, undoes it, and says how things stand. One whose new primary may
already take writes cannot be undone, and is finished instead.

A monitor would begin again what it had begun by itself. So after a failover or a reopening of its own it is paused,
and a rejoin is not tried again until that server restarts or you run C<regent rejoin>.

An unfinished operation that can be neither undone nor finished, because too few servers can be reached, is given up:
its journal goes into the history, no server is changed, and Regent is paused.

=head1 OPTIONS

=over

=item --yes, --dry-run

Do not ask; or only show what would be stopped.

=back

=head1 EXIT CODES

0 it has ended, 1 there is no operation or it goes on, 2 bad usage or config.

=cut
