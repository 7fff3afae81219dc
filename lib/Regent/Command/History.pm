package Regent::Command::History;

use v5.26;
use warnings;
use experimental 'signatures';

use parent 'Regent::Command';

use Regent::Operation::Report qw(report_lines report_subject table);
use Regent::State::History;
use Regent::Util::Error 'fail';
use Regent::Util::Json 'public_json';

use Class::Tiny { history => sub ($self) { $self->cluster->history } };
use List::Util 'first';

use constant TABLE_ROWS => 100;

sub flags          ($self) { return qw(json limit=s before=s) }
sub most_arguments ($self) { return 1 }

sub run ($self, $id = undef) {
    my %range = $self->_range;
    fail(usage => '--limit and --before are for the list; leave them out, or the ID') if %range && defined $id;
    return $self->_show($id)                                                          if defined $id;
    return $self->_list_as_json(%range)                                               if $self->option('json');
    return $self->_list_as_table(limit => TABLE_ROWS, %range);
}

sub _range ($self) {
    my ($limit, $before) = map { $self->option($_) } qw(limit before);
    fail(usage => '--limit takes a number above 0, or all') if defined $limit && $limit !~ /\A(?:[1-9]\d*|all)\z/a;
    fail(usage => q{--before takes an ID, as 'regent history' lists them})
        if defined $before && !Regent::State::History::is_id($before);

    my %range;
    $range{limit}  = $limit eq 'all' ? undef : $limit if defined $limit;
    $range{before} = $before                          if defined $before;
    return %range;
}

sub _show ($self, $id) {
    my @ids = $self->history->ids->get;
    $id = $ids[-1]                        if $id eq 'last' && @ids;
    $id = $self->_last_of_kind($id, @ids) if $id eq 'failover' || $id eq 'switch';
    my $record;
    my $unreadable = $self->history->read_each([grep { $_ eq $id } @ids], sub ($found) { $record = $found })->get;
    fail(usage => $_->{text}) for @$unreadable;
    fail(usage => "there is no operation '$id'; 'regent history' lists them") if !$record;
    $self->print_result($record, report_subject($self->config->name, $record), report_lines($record));
    return 0;
}

sub _last_of_kind ($self, $kind, @ids) {
    my $id = first { (($self->history->find($_)->get // {})->{kind} // '') eq $kind } reverse @ids;
    return $id // fail(usage => "there has been no $kind; 'regent history' lists what there was");
}

sub _list_as_table ($self, %range) {
    my $page = $self->history->page(%range)->get;
    my @rows;
    $self->_read_each($page, sub ($record) { push @rows, _row($record) });
    my @heading = ('ID (UTC)', qw(Kind From To Took Outcome Verdict));
    my $nothing = $range{before} ? 'No earlier operations.' : 'No operations yet.';
    $self->print_result(undef, @rows ? table(\@heading, @rows) : $nothing);
    $self->remark("there are earlier operations: add --before $page->{next_before}, or --limit all")
        if $page->{next_before};
    return 0;
}

sub _row ($record) {
    my $from = $record->{server} // $record->{primary};
    my $to =
        $record->{opened} ? $record->{winner} : $record->{kind} =~ /\A(?:rejoin|reseed)\z/ ? $record->{primary} : '-';
    my $verdict = $record->{verdict} ? $record->{verdict}{name} : '-';
    return [@$record{qw(id kind)}, $from, $to, sprintf('%.3f s', $record->{seconds}), $record->{outcome}, $verdict];
}

# Each record is printed as soon as it is read, into the document that public_json would make of them all.
sub _list_as_json ($self, %range) {
    my $page  = $self->history->page(%range)->get;
    my %frame = (operations => [], $page->{next_before} ? $page->%{next_before} : ());
    print public_json(\%frame) =~ s/"operations": \[\K.*//sr;

    my $count = 0;
    my $print = sub ($record) {
        my $indented = public_json($record) =~ s/\n\z//r =~ s/^/    /mgr;
        print $count++ ? ",\n" : "\n", $indented;
    };
    my $unreadable = $self->_read_each($page, $print);
    print "\n  " if $count;
    print public_json({ operations => [], unreadable => $unreadable }) =~ s/\A.*?\[//sr;
    return 0;
}

sub _read_each ($self, $page, $take) {
    my $unreadable = $self->history->read_each($page->{ids}, $take)->get;
    $self->remark($_->{text}) for @$unreadable;
    return $unreadable;
}

1;

__END__

=head1 NAME

regent history - past operations

=head1 SYNOPSIS

  regent history [--conf FILE] [--limit N] [--before ID] [--json]
  regent history ID|last|failover|switch [--conf FILE] [--json]

=head1 DESCRIPTION

Lists the failovers, switches and repairs that changed something, oldest first. With an ID it prints that operation's
steps, times and verdict; C<last> is the latest of all, and C<failover> and C<switch> the latest of their kind. A record that is damaged is left out, and its file is named.

Every record is kept, unless the config sets C<history_keep>.

=head1 OPTIONS

=over

=item --limit N|all

List only the newest N. By default the table has 100, and JSON has all.

=item --before ID

List only those before this one. When a list leaves earlier operations out, it names the ID to go on with; in JSON, as
C<next_before>.

=back

=head1 EXIT CODES

0 done, 2 bad usage or config, or no such operation.

=cut
