package Regent::Node::Binlog::SourceLog;

use v5.26;
use warnings;
use experimental 'signatures';

# The events of a server's own binlog, from a position to the end of its last file. Here a position is a
# file offset, so finding it is one seek.

use File::Basename 'basename';
use Regent::Node::Binlog::Event qw(HEADER STOP ROTATE has_checksums);
use Regent::Node::Binlog::File;
use Regent::Position::File qw(file_number next_file position_text);
use Regent::Util::Error 'fail';

# Several servers may share a host and a file name, so the server id in the file picks among the directories.
sub new ($class, %args) {
    my $name = basename $args{from}{file};
    my @problems;
    for my $directory (grep { -e "$_/$name" } $args{directories}->@*) {
        my $self = bless { directory => $directory, known_sizes => $args{known_sizes} // {} }, $class;
        my $id   = $self->_open($name) // next;
        return $self->_seek($args{from}) if !$args{server_id} || $id == $args{server_id};
        push @problems, "$directory/$name belongs to server id $id";
    }
    return fail(unreadable => join '; ', "no binlog $name in " . join(', ', $args{directories}->@*), @problems);
}

sub directory   ($self) { return $self->{directory} }
sub description ($self) { return $self->{format} }

sub next_event ($self) {
    while (1) {
        my $file  = $self->{file};
        my $event = $file->event_at($self->{offset});
        $self->_check_header($event) if $event;
        if ($event && $file->is_whole($event)) {
            $file->damaged($event->{offset}, 'a checksum does not match')
                if $self->{checksums} && $event->{offset} > 4 && !$file->checksum_matches($event);
            $self->{offset} += $event->{length};
            $self->{cut_short} = $event->{type} != ROTATE && $event->{type} != STOP;
            @$event{qw(file log)} = ($file, $self->{name});
            return $event;
        }
        last if !$self->_open_next_file;
    }
    return;
}

# Whether this file or a later one ends as a server ends it when it is shut down. Only their ends are read.
sub has_stop_event ($self) {
    while (1) {
        my $length = HEADER + ($self->{checksums} ? 4 : 0);
        my $last   = $self->{file}->event_at($self->{file}->size - $length);
        return 1 if $last && $last->{type} == STOP && $last->{length} == $length && $last->{end} == $self->{file}->size;
        my $name = next_file($self->{name});
        last if !-e "$self->{directory}/$name" || !defined $self->_open($name);
    }
    return 0;
}

# A damaged length must not pass for the torn last event of a crash, or the rest would be dropped silently.
sub _check_header ($self, $event) {
    my $end = $event->{offset} + $event->{length};
    fail(unreadable => $self->{file}->path . ' is larger than 4 GB, where binlog positions wrap')
        if $end >= 2**32 && $end % 2**32 == $event->{end};
    $self->{file}->damaged($event->{offset}, 'no event starts there')
        if $event->{length} < HEADER || !$event->{type} || ($event->{end} && $event->{end} != $end);
    return;
}

sub _open ($self, $name) {
    my $file  = Regent::Node::Binlog::File->new("$self->{directory}/$name");
    my $first = $file->first_event // return;
    @$self{qw(file name offset format cut_short)} = ($file, $name, 4, $file->contents($first), 0);
    $self->{checksums} = has_checksums($self->{format});
    return $first->{server_id};
}

sub _seek ($self, $from) {
    fail(
        gap => sprintf '%s ends at byte %d, before %s',
        $self->{file}->path, $self->{file}->size, position_text($from)
    ) if $from->{pos} > $self->{file}->size;
    $self->{offset} = $from->{pos};
    return $self;
}

sub _open_next_file ($self) {
    my ($previous, $offset) = @$self{qw(file offset)};
    my $cut_short = $self->{cut_short} || $offset < $previous->size;
    my $name      = next_file($self->{name});

    # After a reboot the file may end cleanly, yet before what replicas have. Reading on would pass over that.
    my $known = $self->{known_sizes}{ $self->{name} } // 0;
    fail(gap => $previous->path . " ends at byte $offset, but once reached $known") if $offset < $known;
    if (!-e "$self->{directory}/$name" || !defined $self->_open($name)) {
        fail(gap => "$self->{directory}/$name is missing or empty, though later binlogs exist")
            if $self->_has_files_after($name);
        return 0;
    }

    # Only a crash leaves a file without its closing event, and then the next file records a server start.
    my $after_restart = unpack 'V', substr $self->{format}, HEADER + 52, 4;
    $previous->damaged($offset, 'it is truncated') if $cut_short && !$after_restart;
    return 1;
}

sub _has_files_after ($self, $name) {
    my $base = $name =~ s/\d+\z//r;
    opendir my $directory, $self->{directory} or fail(unreadable => "cannot list $self->{directory}: $!");
    return grep { /\A\Q$base\E\d+\z/ && file_number($_) > file_number($name) } readdir $directory;
}

1;
