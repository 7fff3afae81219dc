package Regent::Command::History;

use v5.26;
use warnings;
use experimental 'signatures';

use parent 'Regent::Command';

use List::Util 'maxstr';
use Regent::Operation::Report qw(report_lines report_subject table);
use Regent::Util::Error 'fail';

sub flags          ($self) { return 'json' }
sub most_arguments ($self) { return 1 }

sub run ($self, $id = undef) {
    my $cluster    = $self->manager->cluster;
    my $history    = $cluster->history->latest->get;
    my @records    = $history->{operations}->@*;
    my @unreadable = $history->{unreadable}->@*;
    if (defined $id) {
        $id = maxstr(map { $_->{id} } @records, @unreadable) // $id if $id eq 'last';
        fail(usage => $_->{text}) for grep { $_->{id} eq $id } @unreadable;
        my ($record) = grep { $_->{id} eq $id } @records;
        fail(usage => "there is no operation '$id'; 'regent history' lists them") if !$record;
        $self->print_result($record, report_subject($cluster->name, $record), report_lines($record));
        return 0;
    }
    my @rows = map { [
        @$_{qw(id kind)},
        $_->{server} // $_->{primary},
        $_->{opened} ? $_->{winner} : $_->{server} ? $_->{primary} : '-',
        sprintf('%.3f s', $_->{seconds}),
        $_->{outcome}, $_->{verdict} ? $_->{verdict}{name} : '-'
    ] } @records;
    say {*STDERR} "regent history: $_->{text}" for @unreadable;
    $self->print_result($history,
        @rows ? table(['ID (UTC)', qw(Kind From To Took Outcome Verdict)], @rows) : 'No operations yet.');
    return 0;
}

1;

__END__

=head1 NAME

regent history - past operations

=head1 SYNOPSIS

  regent history [ID | last] --conf FILE [--json]

=head1 DESCRIPTION

Lists the failovers, switches and repairs that changed something, oldest first. With an ID it prints that operation's
steps, times and verdict. A record that is damaged is left out, and its file is named.

=head1 EXIT CODES

0 done, 2 bad usage or config, or no such operation.

=cut
